// An empty library. Linking to it gives the front library its dependency on the driver's other name.
