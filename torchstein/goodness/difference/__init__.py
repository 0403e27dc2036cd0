"""Do several samples differ, and in what?"""
