"""Drawing a timeline as a web page."""
