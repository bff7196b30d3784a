"""Which stored chunks an engine may trust: its generations, and audits of its hits."""
