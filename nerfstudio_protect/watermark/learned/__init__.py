"""NGS-Marker's learned scheme: a trained injector and extractor, for short messages and small images."""
