"""What libraries' calls do, and how to watch them. A library or a vendor is one file."""
