"""One file for each kind of kernel. Each describes its work as data and emits it for any vector width."""
