"""Ray's job API, served on the dashboard's port.

`routes` has the HTTP side and who may use it, `jobs` what the requests mean, and `packages` the
uploads. All state is the control service's, so nothing is lost with this process.
"""
