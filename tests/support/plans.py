from support.data import data_files


def written(out):
    return sorted(data_files(out))
