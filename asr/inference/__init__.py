"""Using a trained model: transcribing, aligning, tuning its language model and exporting."""
