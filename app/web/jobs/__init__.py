"""The jobs that run on the web: users' handlers, decisions and deliveries."""
