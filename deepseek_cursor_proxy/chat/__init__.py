"""The pure core: any client's request becomes one ChatRequest, and a reply becomes what clients accept."""
