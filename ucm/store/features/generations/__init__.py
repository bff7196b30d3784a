"""What each root of keys stands for, so that operators can tell the chunks of two roots apart."""
