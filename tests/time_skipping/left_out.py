def lack_of(id):
    return None
