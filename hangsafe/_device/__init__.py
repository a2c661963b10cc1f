"""Arrays, their types and layouts, and the back ends that compute on them. Nothing here knows of autograd."""
