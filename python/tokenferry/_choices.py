from tokenferry.errors import InvalidArgument


def check_algorithm(algorithm):
    pass


def choose(native, ranks, options, like, algorithm):
    native.choose([(0, algorithm != "direct", False)])
