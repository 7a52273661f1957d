"""What several test files share. No test module imports another."""
