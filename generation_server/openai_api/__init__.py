"""The OpenAI API, as a translation to Request and from Result."""
