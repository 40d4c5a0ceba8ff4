"""The layers. Import them from `gluon_cdopt`."""
