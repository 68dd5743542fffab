"""The recorder, independent of any engine. An engine adapter calls `recorder.Recorder`."""
