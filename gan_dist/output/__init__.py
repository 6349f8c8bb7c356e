"""Images, clips and the HTML report."""
