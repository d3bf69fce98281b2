"""Short-lived children that find devices, fetch models and place them on the devices."""
