"""How traces and measurements are shown: in a terminal, and as a web page. Model text stays text in both."""
