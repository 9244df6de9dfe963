def headline_of(task, tables):
    return {"n": len(tables)}
