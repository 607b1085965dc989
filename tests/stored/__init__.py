"""What earlier releases have stored. These files never change."""
