"""What several topics share: rows, moments, linear algebra, the device and memory."""
