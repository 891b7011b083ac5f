"""AMD GPUs, through AMD SMI or from the files of the amdgpu driver."""
