//! Turns OpenAI and gRPC requests into tokens, and tokens back into text.
