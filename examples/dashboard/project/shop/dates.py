from datetime import datetime


def order_day(order, shop):
    """The day that an order is listed under."""
    return datetime.fromtimestamp(order.placed_at).date()
