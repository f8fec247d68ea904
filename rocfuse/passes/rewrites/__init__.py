"""The rewrite driver, and the patterns and analyses of the passes that run before fusion."""
