"""What every service needs: settings, serving, telemetry and the batcher."""
