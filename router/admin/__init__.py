"""What operators see and steer: /health, /admin/*, /metrics, and the data behind the page."""
