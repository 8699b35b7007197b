"""Short programs that use Keel as a library."""
