"""Python ops become typed expression graphs. Private."""
