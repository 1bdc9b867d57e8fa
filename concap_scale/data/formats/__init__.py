"""One reader for each kind of file or object. `concap_scale.data.sources` chooses among them."""
