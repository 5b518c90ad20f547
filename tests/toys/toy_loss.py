def error(predicted, target):
    # Halved, as in the derivative of a squared error.
    return 0.5 * (target - predicted)
