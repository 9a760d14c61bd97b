"""How results are shown: numbers in words, plots, and the page. Nothing here estimates."""
