"""The dashboard's pages. It is a package so that its tests can share a browser and a cluster."""
