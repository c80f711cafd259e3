"""The five kinds of data, each as a loader and as a plain Dataset."""
