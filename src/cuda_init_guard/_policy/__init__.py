"""What is accepted, and what fails."""
