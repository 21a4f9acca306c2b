"""The ORT flatbuffer: a save_x and a load_x for each of its tables."""
