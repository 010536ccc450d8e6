"""The shipped JSON recipes, loading a recipe, and the settings derived for it."""
