"""What a study is, and running one in a folder, here or on a cluster."""
