"""What every engine adapter uses to hook a torch model. It imports no engine."""
