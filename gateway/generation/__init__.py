"""The one path under all dialects: model, prompt, parameters, tasks and choices."""
