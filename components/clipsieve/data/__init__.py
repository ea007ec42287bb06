"""Pool readers, image decoding, stored features and subsets."""
