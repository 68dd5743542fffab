"""`tapreport weights verify`: will this folder load as the model that it claims to be?"""
