"""The console, in headless Chromium, against real servers. As a package, they share both."""
