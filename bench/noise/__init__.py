"""`make noise`: on pretrained models, how often healthy traffic raises an alarm, and how often damage does not."""
