"""Taking, holding and releasing locks in a script or an activity."""
