"""The web role: accepts jobs, keeps them and hands them out."""
