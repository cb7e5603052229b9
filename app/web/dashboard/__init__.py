"""The dashboard at /: pages rendered on the server, for whoever has the ADMIN_TOKEN."""
