"""Between text and tokens: the chat template, and the reading of a reply as its tokens come."""
