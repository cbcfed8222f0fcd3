"""What an engine does around a model of pictures: fitting camera frames before it, and finding boxes after it."""
