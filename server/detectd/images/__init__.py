"""Image files on the CPU: their headers, their pixels, and boxes drawn on them."""
