"""Opens what earlier releases stored, `stores` and `runs`, so that no other code needs to know of format versions."""
