"""The JSON behind the pages, with a module for each page of `static/pages`.

A module's `VIEWS` are served as /api/NAME. `app.py` lists the modules.
"""
